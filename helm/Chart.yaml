apiVersion: v2
name: margrave
description: Serves kernel SVMs over HTTP, and retrains them on a schedule
type: application
version: 0.3.0
appVersion: "0.3.0"
keywords: [svm, machine-learning, inference]
