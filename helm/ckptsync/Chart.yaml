apiVersion: v2
name: ckptsync
description: A training Job whose checkpoints outlive its pods; injection by annotation; alerts and a dashboard.
type: application
version: 0.1.0
appVersion: 0.1.0
# Native sidecars and podReplacementPolicy are on by default from here.
kubeVersion: ">=1.29.0-0"
