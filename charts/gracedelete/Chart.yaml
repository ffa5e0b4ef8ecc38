apiVersion: v2
name: gracedelete
description: Makes deleting a pod safe
type: application
version: 0.3.0
appVersion: 0.3.0
# Match conditions and the preStop sleep are on by default from 1.30.
kubeVersion: ">=1.30.0-0"
keywords: [admission-webhook, graceful-shutdown, drain]
