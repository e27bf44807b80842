// libhccl.so: torch_npu configures it as it starts. There are no collectives yet.
#include "../acl/runtime.h"

ACL_API sim::Status HcclSetConfig() { return sim::kOk; }
