# A stand-in for apache/kafka, with the same release, user and paths.
# KafkaDockerWrapper is what the real image turns its KAFKA_* variables into settings with.
FROM debian-base
RUN apt-get update -qq && apt-get install -qq --no-install-recommends default-jre-headless >/dev/null
COPY libs /opt/kafka/libs
RUN useradd --uid 1000 appuser \
    && mkdir -p /opt/kafka/bin /opt/kafka/config /etc/kafka/docker /mnt/shared/config /var/lib/kafka/data \
    && cd /etc/kafka/docker && touch server.properties \
    && echo 'Configuration: {Loggers: {Root: {level: INFO}, Logger: []}}' | tee log4j2.yaml tools-log4j2.yaml \
    && printf '#!/bin/sh\nexec java -cp "/opt/kafka/libs/*" org.apache.kafka.tools.BrokerApiVersionsCommand "$@"\n' \
        >/opt/kafka/bin/kafka-broker-api-versions.sh \
    && chmod +x /opt/kafka/bin/* && chown -R appuser /opt/kafka/config /var/lib/kafka
USER appuser
ENV CLUSTER_ID=Z3B1dmlnaWwtdGVzdC1pZA CLASSPATH=/opt/kafka/libs/*
CMD java kafka.docker.KafkaDockerWrapper setup --default-configs-dir /etc/kafka/docker \
        --mounted-configs-dir /mnt/shared/config --final-configs-dir /opt/kafka/config; \
    exec java -Xmx1g kafka.Kafka /opt/kafka/config/server.properties
