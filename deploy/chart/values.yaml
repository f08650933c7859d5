# Built from deploy/Containerfile, and pushed where the cluster can pull it.
image: ""
# What Kubernetes pulls that image with, as in [{name: SECRET}].
imagePullSecrets: []
# s3://BUCKET/PREFIX
bucket: ""
# A Secret of variables: SPACE_DATABASE, and the bucket's, such as AWS_ACCESS_KEY_ID.
credentialsSecret: space-credentials
# A Secret whose entry `key` has the cluster's key.
keySecret: space-key
# A ConfigMap whose entry `ca.crt` has the database's authority, such as the bundle of Amazon RDS.
# With it, the database's certificate is verified unless SPACE_DATABASE has another `sslmode`.
databaseAuthority: ""
# For the service accounts RELEASE-control, RELEASE-controller and RELEASE-node, which all use the
# bucket. On EKS that is {eks.amazonaws.com/role-arn: ARN}.
serviceAccountAnnotations: {}
lease: 30s

control:
  replicas: 2
  port: 7700
  # A Secret of type kubernetes.io/tls. Without one, allowPlainHttp must be true.
  tlsSecret: ""
  allowPlainHttp: false
  resources:
    requests: {cpu: 100m, memory: 256Mi}

controller:
  # Without it there are no resources, and nothing holds a machine that Kubernetes drains.
  enabled: true
  resources:
    requests: {cpu: 50m, memory: 128Mi}

node:
  port: 7701
  # Best on Btrfs that is mounted with user_subvol_rm_allowed. Without reflinks the timeline is coarse.
  hostPath: /var/lib/space
  # The device plugin's resource that gives a pod /dev/kvm.
  kvmResource: devices.kubevirt.io/kvm
  # In place of a device plugin. It also lets the node mount Btrfs in a loop image.
  privileged: false
  # Runs sandboxes on gVisor, which needs no KVM. Build the image with BACKEND=gvisor.
  gvisor: false
  # Runs VMs without KVM, which is no security boundary.
  allowEmulation: false
  # What its sandboxes may have, such as 200Gi. The pod requests as much.
  memoryBudget: ""
  # How long a node has to move its sandboxes, when its pod is ended.
  drainSeconds: 900
  # The text of config.toml, and a Secret of the variables that it names.
  config: ""
  configSecret: ""
  # A Secret of type kubernetes.io/dockerconfigjson, with the logins for the images of sandboxes.
  registrySecret: ""
  nodeSelector: {}
  tolerations: []
  resources: {}
