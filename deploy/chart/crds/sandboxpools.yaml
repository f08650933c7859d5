apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: sandboxpools.space.internal
spec:
  group: space.internal
  scope: Namespaced
  names: {kind: SandboxPool, plural: sandboxpools, singular: sandboxpool, categories: [space]}
  versions:
    - name: v1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Ready, type: string, jsonPath: '.status.conditions[0].status'}
        - {name: Size, type: integer, jsonPath: .spec.size}
        - {name: Members, type: integer, jsonPath: .status.ready}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: VMs of a template that are kept ready.
          type: object
          required: [spec]
          properties:
            status: {type: object, x-kubernetes-preserve-unknown-fields: true}
            spec:
              type: object
              required: [template, size]
              properties:
                template:
                  type: string
                  maxLength: 63
                  x-kubernetes-validations:
                    - {rule: self == oldSelf, message: a pool keeps its template}
                size: {type: integer, minimum: 0, maximum: 1024, description: How many there are in the whole cluster.}
                max: {type: integer, minimum: 0, maximum: 1024, description: How far it grows with demand.}
                warm: {type: string, description: A shell line that each runs beforehand.}
