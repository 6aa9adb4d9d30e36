# Name your image and your brokers here. docs/kubernetes.md gives the reason for each privilege.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: gpuvigil
resources: [namespace.yaml, collector.yaml, worker.yaml, serve.yaml]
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
# Each of these files says what it is for.
# patches:
#   - path: nri.yaml
#   - path: mig.yaml
#   - path: kernel-log.yaml
