// The rest of what torch_npu 2.14 links to or asks for by name.
#include "runtime.h"

// clang-format off
#define IGNORED(name) ACL_API sim::Status name() { return sim::kOk; }
#define MISSING(name) \
  ACL_API sim::Status name() { return sim::fail(sim::kNotSupported, #name " is not simulated"); }

// Set-up and tuning that mean nothing without a chip.
IGNORED(aclInit) IGNORED(aclFinalize) IGNORED(aclAppLog) IGNORED(aclrtResetDevice)
IGNORED(aclrtSetStreamFailureMode) IGNORED(aclrtSetOpWaitTimeout) IGNORED(aclrtSetDeviceSatMode)
IGNORED(aclrtSetOpExecuteTimeOut) IGNORED(aclrtSetStreamOverflowSwitch)
IGNORED(aclrtSetStreamAttribute) IGNORED(aclrtGetLastError) IGNORED(aclrtPeekAtLastError)
IGNORED(aclrtDeviceGetUuid)
IGNORED(aclrtHostRegister) IGNORED(aclrtHostRegisterV2) IGNORED(aclrtHostUnregister)
IGNORED(MsprofRegisterCallback)

// The profiler, and dumps.
MISSING(MsprofGetHashId) MISSING(MsprofReportAdditionalInfo) MISSING(MsprofReportApi)
MISSING(MsprofReportCompactInfo) MISSING(MsprofSysCycleTime) MISSING(aclmdlFinalizeDump)
MISSING(aclmdlInitDump) MISSING(aclmdlSetDump)

// CANN's operators. Reaching one means that vllm_accel/simulator has no kernel for it.
MISSING(aclCreateDataBuffer) MISSING(aclCreateTensorDesc) MISSING(aclDestroyDataBuffer)
MISSING(aclDestroyTensorDesc) MISSING(aclGetTensorDescDimV2) MISSING(aclGetTensorDescFormat)
MISSING(aclGetTensorDescNumDims) MISSING(aclGetTensorDescType) MISSING(aclSetTensorDescName)
MISSING(aclSetTensorFormat) MISSING(aclSetTensorPlaceMent) MISSING(aclSetTensorShape)
MISSING(aclopCompileAndExecute) MISSING(aclopCreateAttr) MISSING(aclopDestroyAttr)
MISSING(aclopSetAttrBool) MISSING(aclopSetAttrDataType) MISSING(aclopSetAttrFloat)
MISSING(aclopSetAttrInt) MISSING(aclopSetAttrListBool) MISSING(aclopSetAttrListFloat)
MISSING(aclopSetAttrListInt) MISSING(aclopSetAttrListListInt) MISSING(aclopSetAttrString)

// Device binaries.
MISSING(aclrtBinaryGetFunction) MISSING(aclrtBinaryLoadFromData) MISSING(aclrtGetFunctionAddr)
MISSING(rtDevBinaryRegister) MISSING(rtFunctionRegister) MISSING(rtGetC2cCtrlAddr)
MISSING(rtKernelLaunch)

// Virtual, shared and peer memory.
MISSING(aclrtDeviceCanAccessPeer) MISSING(aclrtDeviceEnablePeerAccess)
MISSING(aclrtDeviceGetBareTgid) MISSING(aclrtFreePhysical) MISSING(aclrtMallocPhysical)
MISSING(aclrtMapMem) MISSING(aclrtMemExportToShareableHandle)
MISSING(aclrtMemImportFromShareableHandle) MISSING(aclrtMemSetPidToShareableHandle)
MISSING(aclrtReleaseMemAddress) MISSING(aclrtReserveMemAddress) MISSING(aclrtUnmapMem)

// Host callbacks, and the older kind of external event.
MISSING(aclrtProcessReport) MISSING(aclrtResetEvent)
