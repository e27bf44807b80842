"""Plans the graphs of other command lines in a running engine's process, and captures none."""

from tests.device.kit import host


def target_coverage(arguments, variants):
    """For each variant of `arguments`: the loads with a full graph, and what start-up would say."""
    from vllm import EngineArgs
    from vllm.v1.worker.gpu.cudagraph_utils import ModelCudaGraphManager

    from vllm_accel.observability import startup
    from vllm_accel.worker.v2.managers import TargetGraphManager

    runner, results = host._host.runner, []
    for variant in variants:
        config = EngineArgs(**arguments | variant).create_engine_config()
        width, query_len = config.scheduler_config.max_num_seqs, config.uniform_decode_query_len
        mode = config.compilation_config.cudagraph_mode
        stock = ModelCudaGraphManager(config, runner.device, mode, {query_len: width})
        manager = TargetGraphManager(stock, runner.context, runner.fused_target)
        manager._graphs_captured = True
        loads = [
            load
            for load in range(1, width + 1)
            if manager.dispatch(load, load * query_len, query_len, 0, query_len).uniform_token_count
        ]
        role = startup.Role(manager.role, manager.coverage(), manager.capture_cost)
        results.append((loads, [cause for cause, _ in startup._missing_graphs([role], width)]))
    return results
