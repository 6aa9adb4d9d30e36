from gpuvigil.commands import options
from gpuvigil.commands.running import HealthFile, prepare_topics, stop_on_signal
from gpuvigil.config import load_settings


def process(
    brokers: options.Brokers = None,
    topic_prefix: options.TopicPrefix = None,
    create_topics: options.CreateTopics = None,
    config: options.Config = None,
) -> None:
    """Run a worker, which turns telemetry into alerts. Start more to scale."""
    settings = load_settings(config, brokers=brokers, topic_prefix=topic_prefix, create_topics=create_topics)
    stop = stop_on_signal()

    from gpuvigil.models.policy import Policy
    from gpuvigil.streams.worker import WorkerOptions, run_worker

    worker_options = WorkerOptions(
        policy=Policy(settings),
        partitions=prepare_topics(settings),
        checkpoint_interval_s=settings.checkpoint_interval_s,
        session_timeout_s=settings.session_timeout_s,
        on_progress=HealthFile(settings.health_file).touch,
    )
    run_worker(settings, worker_options, stop)
