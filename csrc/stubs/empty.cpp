// torch_npu links to several CANN libraries that need only exist. This is each of them.
