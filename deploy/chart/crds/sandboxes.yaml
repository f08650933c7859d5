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
                    self.template == oldSelf.template && self.?env == oldSelf.?env && self.?cpus == oldSelf.?cpus
                    && self.?memory == oldSelf.?memory && self.?disk == oldSelf.?disk
              properties:
                template: {type: string, maxLength: 512, description: 'A template, a checkpoint or a registry reference.'}
                state: {type: string, enum: [Running, Paused, Suspended, Stopped], default: Running}
                env: {type: object, additionalProperties: {type: string}}
                cpus: {type: integer, minimum: 1, maximum: 1024}
                memory: {type: string, maxLength: 32, description: Such as 512Mi.}
                disk: {type: string, maxLength: 32, description: Such as 4Gi.}
                policy:
                  description: What it may reach, with the keys of a policy file.
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
