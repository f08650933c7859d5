apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: sandboxes.space.internal
spec:
  group: space.internal
  scope: Namespaced
  names: {kind: Sandbox, plural: sandboxes, singular: sandbox, categories: [space]}
  versions:
    - name: v1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Ready, type: string, jsonPath: '.status.conditions[0].status'}
        - {name: State, type: string, jsonPath: .status.state}
        - {name: Node, type: string, jsonPath: .status.node}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: A durable sandbox of the same name. It is removed with the resource.
          type: object
          required: [spec]
          properties:
            status: {type: object, x-kubernetes-preserve-unknown-fields: true}
            spec:
              type: object
              required: [template]
              x-kubernetes-validations:
                - message: only the state and the policy of a sandbox can change
                  rule: >-
                    has(self.env) == has(oldSelf.env) && has(self.cpus) == has(oldSelf.cpus)
                    && has(self.memory) == has(oldSelf.memory) && has(self.disk) == has(oldSelf.disk)
              properties:
                template:
                  description: A template, a checkpoint or a registry reference.
                  type: string
                  maxLength: 512
                  x-kubernetes-validations: &fixed
                    - {rule: self == oldSelf, message: only the state and the policy of a sandbox can change}
                state: {type: string, enum: [Running, Paused, Suspended, Stopped], default: Running}
                env: {type: object, maxProperties: 1024, additionalProperties: {type: string}, x-kubernetes-validations: *fixed}
                cpus: {type: integer, minimum: 1, maximum: 32, x-kubernetes-validations: *fixed}
                memory: {type: string, maxLength: 32, description: Such as 512Mi., x-kubernetes-validations: *fixed}
                disk: {type: string, maxLength: 32, description: Such as 4Gi., x-kubernetes-validations: *fixed}
                policy:
                  description: What it may reach, with the keys of a policy file.
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
