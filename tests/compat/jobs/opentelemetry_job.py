import os
import time

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

exporter = OTLPSpanExporter(f"{os.environ['WEB_URL']}/v1/traces")
trace.set_tracer_provider(provider := TracerProvider())
provider.add_span_processor(BatchSpanProcessor(exporter, schedule_delay_millis=50))


def job(seconds, end):
    with trace.get_tracer(__name__).start_as_current_span("query"):
        time.sleep(seconds)
        end()
