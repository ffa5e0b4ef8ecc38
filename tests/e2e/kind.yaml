# The drain test needs two schedulable nodes.
apiVersion: kind.x-k8s.io/v1alpha4
kind: Cluster
name: gracedelete-e2e
nodes:
  - role: control-plane
  - role: worker
  - role: worker
