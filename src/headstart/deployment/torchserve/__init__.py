"""TorchServe's files: model archives, config.properties and the model store."""
