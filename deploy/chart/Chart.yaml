apiVersion: v2
name: space
description: MicroVM sandboxes for AI agents
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
