# One release is one party. See docs/kubernetes.md.

# These three have no default.
# role: server        # or site, or helper
# kit: server-kit     # the Secret that holds the kit's files
# image: registry.example.org/fedthorn:0.3.0

# The Secret whose entry `key` is the party's own private key. The helper needs one.
key: ""
# Files of the kit that are too large for a Secret, such as /data/weights.safetensors.
kitFiles: []
# An existing PersistentVolumeClaim, which is mounted read-only at /data.
dataClaim: ""
# Further options of the command, such as [--data, /data/north.csv].
args: []
# The party writes to /work/runs/RUN. Give each new run a new name.
run: first
# Starts a pod with the same volumes that only waits, for `kubectl cp` and `kubectl exec`.
idle: false
# How many failures are followed by a restart. Bad input never is, and an eviction always is.
restarts: 20

# The volume at /work, which holds the runs and a site's privacy count. It outlasts the release.
storage:
  size: 10Gi
  className: ""
  existingClaim: ""

# These three are for the server only.
listen: 0.0.0.0 # or "::" in an IPv6 cluster
service:
  type: ClusterIP
  port: 9092 # the one in the kits' address, and with the type NodePort also the nodes' port
  annotations: {}
  loadBalancerSourceRanges: []
# Prometheus metrics, on a port of the pod that the Service does not expose.
metrics: false

# Where the cluster assigns the three ids itself, set them to null.
podSecurityContext:
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  # Or else each start would open the private folders to the group again.
  fsGroupChangePolicy: OnRootMismatch
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}

# The rest go into the pod as they are.
resources:
  requests: {cpu: 1, memory: 1Gi}
env: []
volumes: []
volumeMounts: []
imagePullPolicy: IfNotPresent
imagePullSecrets: []
podAnnotations: {}
podLabels: {}
nodeSelector: {}
tolerations: []
runtimeClassName: ""
