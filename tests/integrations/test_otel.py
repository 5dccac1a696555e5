import json

import pytest
from opentelemetry.sdk.trace import TracerProvider, sampling
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import waypost
from waypost.integrations.otel import instrument
from waypost.testing import Reply, ScriptedModel

SCRIPT = [Reply("private words", [("pay", {"to": "private name"})]), "private answer"]


@waypost.tool(approve=True)
def pay(to: str) -> str:
    """Pay."""
    return "private receipt"


@pytest.fixture
def spans_of(store):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    stops = []

    def run(script=SCRIPT, **options):
        stops.append(instrument(tracer_provider=provider, **options))
        agent = waypost.Agent(ScriptedModel(script), tools=[pay], store=store)
        try:
            agent.run("r", goal="private goal")
        except waypost.RunWaiting as waiting:
            store.approve("r", waiting.holds[0].id)
            agent.run("r")
        except ZeroDivisionError:
            pass
        return exporter.get_finished_spans()

    yield run
    stops[0]()


def test_a_run_is_one_trace_across_its_owners_with_no_content(store, spans_of):
    spans = spans_of()
    assert {f"{span.context.trace_id:032x}" for span in spans} == {store.read("r").checkpoint.trace_id}
    roots = [span for span in spans if span.parent.is_remote]
    assert [span.name for span in roots] == ["invoke_agent", "waypost resolve", "invoke_agent"]
    assert [span.attributes["waypost.status"] for span in roots] == ["waiting", "active", "done"]
    assert {"waypost.create", "waypost.hold"} <= {event.name for event in roots[0].events}
    assert all(span.status.is_ok for span in spans)
    work = [span for span in spans if span not in roots and "gen_ai.operation.name" in span.attributes]
    assert [span.name for span in work] == ["chat scripted", "execute_tool pay", "chat scripted"]
    assert [span.parent.span_id for span in work] == [roots[at].context.span_id for at in (0, 2, 2)]
    assert work[0].attributes["gen_ai.provider.name"] == "openai"
    used = sum(span.attributes.get("gen_ai.usage.input_tokens", 0) for span in work)
    assert used == store.read("r").checkpoint.input_tokens > 0
    seqs = [span.attributes["waypost.checkpoint.seq"] for span in spans if span.name.startswith("checkpoint")]
    assert seqs == [checkpoint.seq for checkpoint in store.log("r")]
    assert "private" not in "".join(span.to_json() for span in spans)


def test_content_is_recorded_when_asked_for(spans_of):
    by_name = {span.name: span.attributes for span in spans_of(content=True)}
    assert by_name["execute_tool pay"]["gen_ai.tool.call.result"] == "private receipt"
    sent = json.loads(by_name["chat scripted"]["gen_ai.input.messages"])
    assert [message["role"] for message in sent] == ["user", "assistant", "tool"]
    assert sent[1]["parts"][1]["arguments"] == {"to": "private name"}


def test_a_failed_model_call_marks_its_span_and_the_run(spans_of):
    failed = [(span.name, span.attributes["error.type"]) for span in spans_of(lambda _: 1 / 0) if not span.status.is_ok]
    assert failed == [("chat scripted", "ZeroDivisionError"), ("invoke_agent", "ZeroDivisionError")]


def exported(store, sampler=None, **options):
    exporter, provider = InMemorySpanExporter(), TracerProvider(sampler=sampler)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    stop = instrument(tracer_provider=provider)
    try:
        with store.run("r", goal="Greet.", dialect="openai", **options) as run:
            run.request([])
            run.append({"role": "assistant", "content": "Hello."})
    finally:
        stop()
    return exporter.get_finished_spans()


@pytest.mark.parametrize(
    ("trace", "is_kept"),
    [
        ("f" * 16 + "1" * 16, True),
        ("f" * 32, False),
        (f"00-{'f' * 32}-{'1' * 16}-01", True),
        (f"00-{'1' * 32}-{'1' * 16}-00", False),
    ],
)
def test_the_sampler_or_the_caller_decides_for_a_whole_run(trace, is_kept, store):
    assert bool(exported(store, sampling.ParentBasedTraceIdRatio(0.5), trace=trace)) == is_kept


def test_a_models_name_may_hold_a_colon(store):
    (chat,) = [span for span in exported(store, versions={"model": "llama3.1:8b"}) if span.name.startswith("chat")]
    assert (chat.name, chat.attributes["gen_ai.provider.name"]) == ("chat llama3.1:8b", "openai")
