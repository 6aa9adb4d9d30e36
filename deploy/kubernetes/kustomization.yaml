# Name your image and your brokers here. docs/operate/kubernetes.md gives the reason for each privilege.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: gpuvigil
resources: [namespace.yaml, collector.yaml, collector-client.yaml, worker.yaml, serve.yaml]
# For `notify`, add notify.yaml and notify-rbac.yaml, and put its config.toml in a Secret named gpuvigil-notify.
images:
  - name: gpuvigil
    newName: gpuvigil
    newTag: "0.1.0"
configMapGenerator:
  - name: gpuvigil
    literals:
      - GPUVIGIL_BROKERS=kafka:9092
      - GPUVIGIL_CLUSTER=default
      - GPUVIGIL_HEALTH_FILE=/tmp/healthy
replacements:
  - source: {name: gpuvigil-collect, fieldPath: spec}
    targets: [{select: {name: gpuvigil-collect-client}, fieldPaths: [spec]}]
  - source: {name: gpuvigil-collect-client, fieldPath: metadata.labels}
    targets: [{select: {name: gpuvigil-collect-client}, fieldPaths: [spec.template.spec.nodeSelector]}]
  - source: {name: gpuvigil-collect-client, fieldPath: metadata.annotations.label-operator}
    targets:
      - select: {name: gpuvigil-collect-client}
        fieldPaths:
          - spec.template.spec.affinity.nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution.nodeSelectorTerms.0.matchExpressions.0.operator
# Each of these files says what it is for.
# patches:
#   - path: nri.yaml
#   - path: mig.yaml
#   - path: kernel-log.yaml
