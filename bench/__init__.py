"""Measures ckptsync beside s5cmd, rclone and the AWS CLI. See docs/performance.md."""
