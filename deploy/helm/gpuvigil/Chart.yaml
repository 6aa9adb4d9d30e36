apiVersion: v2
name: gpuvigil
description: Streaming anomaly detection for NVIDIA GPU fleets. It needs a Kafka, which it does not install.
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.25.0-0"
