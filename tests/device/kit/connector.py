"""A KV connector that moves nothing, notes its calls, and keeps a finished request for a step."""

from contextlib import contextmanager

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    SupportsHMA,
)

CALLS = []


class Metadata(KVConnectorMetadata):
    pass


class NotingConnector(KVConnectorBase_V1, SupportsHMA):
    def start_load_kv(self, forward_context, **kwargs):
        CALLS.append("load")

    def wait_for_save(self):
        CALLS.append("save")

    def get_finished(self, finished_req_ids):
        """The scheduler frees a request's blocks only once this answer has reached it."""
        CALLS.append("finished")
        return set(finished_req_ids), None

    def request_finished_all_groups(self, request, block_ids):
        return True, None

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return 0, False

    def build_connector_meta(self, scheduler_output):
        return Metadata()

    def wait_for_layer_load(self, layer_name):
        pass

    def save_kv_layer(self, layer_name, kv_layer, attn_metadata, **kwargs):
        pass

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        pass


@contextmanager
def calls_noted(host):
    """Notes, at the start of each step, the connector's calls since the last and who is held."""
    steps = host.notes["connector"] = []

    def note(_step):
        steps.append((CALLS[:], len(host.scheduler.requests)))
        CALLS.clear()

    host.before_step.append(note)
    yield
