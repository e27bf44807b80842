"""Patches of vLLM's argument parsing and API server."""

import os
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from copy import copy
from functools import cache, wraps
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

if TYPE_CHECKING:
    from vllm.config import ModelConfig, ParallelConfig, SpeculativeConfig, VllmConfig
    from vllm.lora.request import LoRARequest

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


@cache
def check_arguments_first(check: Callable[[Any], None]) -> None:
    """Let `check` see the engine's arguments before vLLM reads the model.

    vLLM's own validation comes before every platform hook, and its errors give no hint. This can
    go when `Platform` gets a hook on `EngineArgs`.
    """
    from vllm.engine.arg_utils import EngineArgs

    create = EngineArgs.create_model_config

    def create_checked(self: EngineArgs) -> "ModelConfig":
        check(self)
        return create(self)

    EngineArgs.create_model_config = create_checked


def check_flag_first(parser: Any, flag: str, check: Callable[[str], None]) -> None:
    """Let `check` see the text of one of vLLM's flags before vLLM converts it.

    A misspelt `cudagraph_mode` ends vLLM's parser with a bare KeyError. This can go when vLLM
    names the valid modes.
    """
    if (action := parser._option_string_actions.get(flag)) is None:
        return
    convert = action.type

    def convert_checked(text: str) -> Any:
        check(text)
        return convert(text)

    action.type = convert_checked


@cache
def read_config_after_equals() -> None:
    """Let `--config=FILE` mean `--config FILE`.

    vLLM's parser accepts it and never opens the file. This can go when it looks for both forms.
    """
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parse = FlexibleArgumentParser.parse_args

    def parse_split(
        self: FlexibleArgumentParser, args: list[str] | None = None, namespace: Any = None
    ) -> Any:
        split: list[str] = []
        for argument in sys.argv[1:] if args is None else args:
            split += argument.split("=", 1) if argument.startswith("--config=") else [argument]
        return parse(self, split, namespace)

    FlexibleArgumentParser.parse_args = parse_split


class SpeculatorsSettings(dict[str, Any]):
    """The user's speculative settings, when the model to serve was a speculators checkpoint."""

    # The method, the drafter and the depth that the checkpoint asks for.
    implied: dict[str, Any]


@cache
def keep_settings_beside_speculators() -> None:
    """Keep the user's speculative settings apart from those of a speculators checkpoint.

    vLLM merges the two and overwrites the user's method, `none` and `auto` included. This can go
    when a method that the user names wins.
    """
    from vllm.engine import arg_utils

    override = arg_utils.maybe_override_with_speculators

    def override_apart(
        model: str,
        tokenizer: str | None,
        trust_remote_code: bool,
        revision: str | None = None,
        vllm_speculative_config: dict[str, Any] | None = None,
        hf_token: bool | str | None = None,
        **hub_options: object,
    ) -> tuple[str, str | None, dict[str, Any] | None]:
        model, tokenizer, implied = override(
            model, tokenizer, trust_remote_code, revision, None, hf_token, **hub_options
        )
        if implied is None or not isinstance(vllm_speculative_config, dict | None):
            return model, tokenizer, vllm_speculative_config
        settings = SpeculatorsSettings(vllm_speculative_config or {})
        settings.implied = implied
        return model, tokenizer, settings

    arg_utils.maybe_override_with_speculators = override_apart


@cache
def build_speculation_with(build: Callable[..., Any]) -> None:
    """Let `build` rewrite the user's speculative settings, and call vLLM's constructor on them.

    vLLM's method registry can neither supply a default when the user gave nothing, nor accept
    settings of ours, and every platform hook runs after the settings were checked. This can go
    when `Platform` gets a hook on `EngineArgs`.
    """
    from vllm.engine.arg_utils import EngineArgs

    create = EngineArgs.create_speculative_config

    def create_ours(
        self: EngineArgs,
        target_model_config: "ModelConfig",
        target_parallel_config: "ParallelConfig",
    ) -> "SpeculativeConfig | None":
        def create_stock(settings: dict[str, Any]) -> Any:
            resolved = copy(self)  # the same arguments may be turned into a config again
            resolved.speculative_config = settings
            resolved.spec_method = resolved.spec_model = resolved.spec_tokens = None
            return create(resolved, target_model_config, target_parallel_config)

        config, options = build(self, target_model_config, target_parallel_config, create_stock)
        self.additional_config = options.added_to(self.additional_config)
        return config

    EngineArgs.create_speculative_config = create_ours


@cache
def allow_beam_allowlists(worker_class: str) -> None:
    """Serve beam search with `allowed_token_ids` beside a drafter.

    vLLM refuses it, but each step of a beam is a request for one token, which has no drafts, and
    the rejection sampler returns its logprobs. This can go when vLLM drops the refusal.
    """
    from vllm.sampling_params import BeamSearchParams, SamplingParams

    configure = BeamSearchParams.configure_logprobs

    def configure_without_drafter(
        self: BeamSearchParams, sampling_params: SamplingParams, config: "VllmConfig"
    ) -> None:
        if config.parallel_config.worker_cls == worker_class:
            config = copy(config)
            config.speculative_config = None
        configure(self, sampling_params, config)

    BeamSearchParams.configure_logprobs = configure_without_drafter


@cache
def check_requests_last(check: Callable[[Any, "ModelConfig"], None]) -> None:
    """Call `check(request, model_config)` on each request as it leaves the front end.

    An error in the worker ends the engine, and `Platform.validate_request` runs before a request
    is complete. This can go when vLLM's front end knows the worker's limits.
    """
    from vllm.v1.engine.input_processor import InputProcessor

    process = InputProcessor.process_inputs

    @wraps(process)
    def process_checked(self: InputProcessor, *args: Any, **kwargs: Any) -> Any:
        request = process(self, *args, **kwargs)
        try:
            check(request, self.model_config)
        except Exception:
            # Rendering has recorded the request's images as sent to the engine.
            unsent = [item.mm_hash for item in request.mm_features or () if item.mm_hash]
            self.renderer.queue_mm_cache_invalidations(unsent)
            raise
        return request

    InputProcessor.process_inputs = process_checked


@cache
def refuse_lost_adapters() -> None:
    """Refuse a request for an adapter that has left the worker's cache and whose files are gone.

    The worker would read them in the middle of a step, and end the engine. This can go when that
    fails only the request.
    """
    from vllm.exceptions import VLLMValidationError
    from vllm.lora.dp_manager import DPLoRAManager

    async def ensure_loaded(self: DPLoRAManager, request: "LoRARequest | None") -> None:
        # Any other path may be a name on the Hub.
        if request is None or not request.lora_path.startswith(("/", "~", ".")):
            return
        if os.path.exists(os.path.expanduser(f"{request.lora_path}/adapter_config.json")):
            return
        cached_by_engine = await self._client.call_utility_all_async("list_loras")
        if all(request.lora_int_id in cached for cached in cached_by_engine):
            return
        try:
            await self.add_lora(request)  # The workers' hosts may have files that this one lacks.
        except Exception as error:
            raise VLLMValidationError(
                f"The LoRA adapter {request.lora_name!r} must be read again, and its files are "
                "gone. Restore them, or raise --max-cpu-loras to keep every adapter in memory.",
                parameter="model",
            ) from error

    DPLoRAManager.ensure_loaded = ensure_loaded


@cache
def publish_with_log_stats(publish: Callable[[Any], Awaitable[None]], worker_class: str) -> None:
    """Have a server of `worker_class` await `publish(client)` whenever it logs its statistics.

    A stat logger plugin sees none of a worker's own figures, and installing one overrides
    --disable-log-stats. This can go when a worker can add to the scheduler's statistics.
    """
    from vllm.v1.engine.async_llm import AsyncLLM

    log_stats = AsyncLLM.do_log_stats

    async def log_and_publish(self: AsyncLLM) -> None:
        await log_stats(self)
        if self.log_stats and self.vllm_config.parallel_config.worker_cls == worker_class:
            await publish(self)

    AsyncLLM.do_log_stats = log_and_publish


@cache
def launch_engines_within(context: Callable[[], AbstractContextManager[None]]) -> None:
    """Have vLLM start its engine processes, and wait for them, inside `context()`.

    An engine that fails to start tells its front end nothing but its exit status. This can go
    when the start-up handshake carries the error.
    """
    from vllm.v1.engine import utils

    def within_context(
        launch: Callable[_Arguments, AbstractContextManager[_Result]],
    ) -> Callable[_Arguments, AbstractContextManager[_Result]]:
        @contextmanager
        def launch_within(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> Iterator[_Result]:
            with context(), launch(*args, **kwargs) as launched:
                yield launched

        return launch_within

    launch = within_context(utils.launch_core_engines)
    for name in ("v1.engine.utils", "v1.engine.core_client", "entrypoints.cli.serve"):
        if module := sys.modules.get(f"vllm.{name}"):  # a later import gets it from `utils`
            vars(module)["launch_core_engines"] = launch
