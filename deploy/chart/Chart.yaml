apiVersion: v2
name: space
description: MicroVM sandboxes for AI agents
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"
