"""The outcomes of torch's tests, and the tests that fail for a reason which the runner cannot see."""

PASSED, WORDING, FAILED = "passed", "passed, but for an error's wording", "FAILED"
GPU, SCRIPT, PRIVATE, SKIPPED = "needs a GPU", "TorchScript", "uses private names", "skipped by torch"
ON_PURPOSE = "differs on purpose"

NOT_RUN = {
    # Its other ranks would wait for the failed one until the time limit.
    "DistAutogradTest.test_trainer_ps_torchscript_functions": SCRIPT,
}

DIFFERENCES = {
    # It demands that backward hangs when a call's result is unused.
    "DistAutogradTest.test_backward_unused_send_function": ON_PURPOSE,
    # These demand that torch.profiler does not show calls.
    "RpcTest.test_profiler_with_async_rpc_udf": ON_PURPOSE,
    "RpcTest.test_profiler_with_async_rpc_udf_single_threaded": ON_PURPOSE,
    # These demand that a subclass of RpcBackendOptions is refused. Ours is also TensorPipeRpcBackendOptions.
    "RpcTest.test_cannot_infer_backend_from_options": ON_PURPOSE,
    "TensorPipeAgentRpcTest.test_mismatched_type_for_options": ON_PURPOSE,
    # It demands that a backend's name is refused in place of the backend.
    "RpcTest.test_wrong_types": ON_PURPOSE,
    # These expect the RuntimeError of TorchScript's interpreter, and get the error that Python raises.
    "RpcTest.test_wait_all_exit_early_script_function": SCRIPT,
    "TensorPipeAgentRpcTest.test_op_with_invalid_args": SCRIPT,
    # _call_end_callbacks_on_future and _call_end_callbacks_on_jit_fut
    "RpcTest.test_async_record_function_cbs_jit_call": PRIVATE,
    "RpcTest.test_async_record_function_double_end_callbacks": PRIVATE,
    "RpcTest.test_async_record_function_legacy": PRIVATE,
    # torch.distributed.rpc.internal
    "RpcTest.test_py_nested_pickle": PRIVATE,
    "RpcTest.test_use_rref_after_shutdown": PRIVATE,
    # torch._C.Future
    "RpcTest.test_rref_get_future": PRIVATE,
    # _wait_all_workers
    "RpcTest.test_wait_all_workers_timeout": PRIVATE,
    # _get_current_rpc_agent
    "TensorPipeAgentRpcTest.test_infer_backend_from_options": PRIVATE,
    # _ignore_rref_leak
    "RpcTest.test_rref_leak": PRIVATE,
    # _REMOTE_MODULE_PICKLED_ATTRIBUTES
    "ThreeWorkersRemoteModuleTest.test_send_remote_module_over_the_wire": PRIVATE,
}
