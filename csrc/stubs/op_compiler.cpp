// libacl_op_compiler.so: torch_npu sets options here as it starts, and nothing is compiled.
#include "../acl/runtime.h"

ACL_API sim::Status aclSetCompileopt() { return sim::kOk; }
ACL_API sim::Status aclrtSetSysParamOpt() { return sim::kOk; }
ACL_API sim::Status aclrtCtxSetSysParamOpt() { return sim::kOk; }

ACL_API sim::Status aclrtGetSysParamOpt(int, int64_t* value) {
  *value = 0;
  return sim::kOk;
}
