"""What we rely on in vLLM's source, as it was when somebody last read it.

`vllm.yaml` holds the record. After you have acted on each difference, or have overridden
another method, write it anew:

    vllm-accel simulate -- python -m tests.contract.record

vLLM is read as text, so a release whose modules we cannot import still gives a full list.
"""

import ast
import builtins
import inspect
import pkgutil
from functools import cache
from importlib import import_module
from importlib.metadata import distribution
from importlib.util import find_spec
from pathlib import Path

import yaml

import vllm_accel

PATH = Path(__file__).with_name("vllm.yaml")
HAS_NPU = find_spec("torch_npu") is not None
GPU = "vllm.v1.worker.gpu"

# What `compat` replaces or wraps.
PATCHED = f"""
    vllm.engine.arg_utils:EngineArgs.create_model_config
    vllm.engine.arg_utils:EngineArgs.create_speculative_config
    vllm.entrypoints.launchers.launcher:serve_http
    vllm.lora.dp_manager:DPLoRAManager.ensure_loaded
    vllm.lora.model_manager:LoRAModelManager.activate_adapter
    vllm.model_executor.layers.mamba.ops.gdn_replayssm:gdn_replayssm_verify
    vllm.model_executor.model_loader.base_loader:BaseModelLoader.create_model
    vllm.sampling_params:BeamSearchParams.configure_logprobs
    vllm.transformers_utils.config:maybe_override_with_speculators
    vllm.utils.argparse_utils:FlexibleArgumentParser.parse_args
    vllm.v1.engine.async_llm:AsyncLLM.do_log_stats
    vllm.v1.engine.core:EngineCore.step_with_batch_queue
    vllm.v1.engine.core:EngineCoreProc.execute_dummy_batch
    vllm.v1.engine.input_processor:InputProcessor.process_inputs
    vllm.v1.engine.utils:CoreEngineProcManager.monitor_engine_liveness
    vllm.v1.engine.utils:launch_core_engines
    vllm.v1.executor.multiproc_executor:MultiprocExecutor.start_worker_monitor
    vllm.v1.executor.multiproc_executor:WorkerProc._execute_worker_rpc
    vllm.v1.kv_cache_interface:create_kv_cache_views
    vllm.v1.serial_utils:run_method
    {GPU}.attn_utils:get_attn_cg_support
    {GPU}.dp_utils:dispatch_cg_and_sync_dp
    {GPU}.model_states.mamba_hybrid:MambaHybridModelState.postprocess_state
    {GPU}.model_states.mamba_hybrid:MambaHybridModelState.preprocess_state
    {GPU}.spec_decode.speculator_config:DraftModelSpeculatorConfig.draft_hf_overrides
""".split()

# The round does the work of these, and never calls them.
REPLACED_BY_THE_ROUND = f"""
    {GPU}.async_utils:AsyncOutput.get_output
    {GPU}.model_runner:GPUModelRunner.execute_model
    {GPU}.model_runner:GPUModelRunner.postprocess_sampled
    {GPU}.model_runner:GPUModelRunner.prepare_attn
    {GPU}.model_runner:GPUModelRunner.sample
    {GPU}.model_runner:GPUModelRunner.sample_tokens
    {GPU}.sample.sampler:Sampler.apply_sampling_params
    {GPU}.spec_decode.rejection_sampler:RejectionSampler._verify
""".split()

# A graph reads copies of these states, and the round fills in these records itself.
STATES = f"""
    vllm.v1.core.sched.output:SchedulerOutput
    vllm.v1.outputs:ModelRunnerOutput
    vllm.v1.worker.replayssm_utils:ReplaySSMModelContext
    {GPU}.input_batch:InputBatch
    {GPU}.model_states.mamba_hybrid:MambaHybridModelState
    {GPU}.sample.bad_words:BadWordsState
    {GPU}.sample.logit_bias:LogitBiasState
    {GPU}.sample.penalties:PenaltiesState
    {GPU}.sample.sampler:Sampler
    {GPU}.sample.states:SamplingStates
    {GPU}.sample.thinking_budget:ThinkingBudgetState
    {GPU}.spec_decode.rejection_sampler:RejectionSampler
    {GPU}.states:RequestState
""".split()


@cache
def _parsed(module):
    path = Path(distribution("vllm").locate_file(module.replace(".", "/")))
    return ast.parse(
        (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text()
    )


def definition(name):
    """The syntax tree of `module:Class.method`. Of overloads, the last is the real one."""
    module, _, path = name.partition(":")
    node = _parsed(module)
    for part in path.split("."):
        found = [child for child in node.body if getattr(child, "name", None) == part]
        assert found, f"vLLM no longer has {name}"
        node = found[-1]
    return node


def signature(name):
    """Each parameter in order, with its kind and its default."""
    given = definition(name).args

    def described(parameters, defaults):
        defaults = [None] * (len(parameters) - len(defaults)) + defaults
        return [
            each.arg if default is None else f"{each.arg}={ast.unparse(default)}"
            for each, default in zip(parameters, defaults, strict=True)
        ]

    parameters = described(given.posonlyargs + given.args, given.defaults)
    if given.vararg or given.kwonlyargs:
        parameters.append(f"*{given.vararg.arg}" if given.vararg else "*")
    parameters += described(given.kwonlyargs, given.kw_defaults)
    if given.kwarg:
        parameters.append(f"**{given.kwarg.arg}")
    return ", ".join(parameters)


def uses(name):
    """What a method calls, and what it reads or writes of `self` and of the scheduler's output."""
    nodes = [node for statement in definition(name).body for node in ast.walk(statement)]
    called = {ast.unparse(node.func) for node in nodes if isinstance(node, ast.Call)}
    touched = {ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute)}
    names = called | {each for each in touched if each.startswith(("self.", "scheduler_output."))}
    names = {each for each in names if each.replace(".", "").isidentifier()} - set(dir(builtins))
    # `self.a.b` says all that `self.a` does.
    return sorted(names - {each.rpartition(".")[0] for each in names})


def fields(name):
    """The fields that a class declares, and those that its methods assign."""
    node = definition(name)
    declared = {each.target.id for each in node.body if isinstance(each, ast.AnnAssign)}
    assigned = {
        each.attr
        for each in ast.walk(node)
        if isinstance(each, ast.Attribute) and isinstance(each.ctx, ast.Store)
        if ast.unparse(each.value) == "self"
    }
    return sorted(declared | assigned)


def _our_classes():
    # The CUDA platform needs a driver, and overrides nothing of vLLM's itself.
    skipped = ["bench", "cli", "doctor", "selftest", "simulator", "platform.cuda"]
    if not HAS_NPU:
        skipped += ["backends.npu", "platform.npu"]
    root = Path(vllm_accel.__file__).parent
    for path in sorted(root.rglob("*.py")):
        name = ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
        if name != "__init__" and not name.startswith(tuple(skipped)):
            module = import_module(f"vllm_accel.{name}")
            for _, each in inspect.getmembers(module, inspect.isclass):
                if each.__module__ == module.__name__:
                    yield each


def _function(member):
    for wrapped in ("__func__", "fget", "func"):  # a class method, a property, a cached property
        member = getattr(member, wrapped, member)
    member = inspect.unwrap(member)
    return member if inspect.isfunction(member) else None


def overrides():
    """Each method of ours that hides one of vLLM's, with that method's name."""
    found = set()
    for ours in _our_classes():
        # A mixin's methods meet vLLM's only in the class that lists both.
        for index, owner in enumerate(ours.__mro__):
            if not owner.__module__.startswith("vllm_accel."):
                continue
            stock = [base for base in ours.__mro__[index:] if base.__module__.startswith("vllm.")]
            for method, member in vars(owner).items():
                base = next((base for base in stock if method in vars(base)), None)
                theirs = base and _function(vars(base)[method])
                # A dataclass's methods have no source.
                if theirs and _function(member) and theirs.__code__.co_filename.endswith(".py"):
                    found.add((_function(member), f"{base.__module__}:{base.__name__}.{method}"))
    return found


def stand_ins():
    """The kernels and functions that the NPU replaces."""
    if not HAS_NPU:
        return set()
    replacements = pkgutil.resolve_name("vllm_accel.backends.npu.kernels:REPLACEMENTS")
    return {":".join(name.rsplit(".", 1)) for name in replacements}


def replaced_names():
    return {name for _, name in overrides()} | stand_ins() | set(PATCHED)


def load():
    return yaml.safe_load(PATH.read_text())


def write():
    assert HAS_NPU, __doc__
    from vllm.platforms import current_platform  # noqa: F401  (our modules need it resolved)

    record = {
        "version": 1,
        "signatures": {name: signature(name) for name in sorted(replaced_names())},
        "uses": {name: " ".join(uses(name)) for name in REPLACED_BY_THE_ROUND},
        "fields": {name: " ".join(fields(name)) for name in STATES},
    }
    text = yaml.safe_dump(record, sort_keys=False, width=90)
    PATH.write_text(f"# Written by record.py, which says how to use it.\n{text}")


if __name__ == "__main__":
    write()
