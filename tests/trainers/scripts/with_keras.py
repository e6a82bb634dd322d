"""Keras on torch: a `.keras` file each epoch, or with `backup` its `BackupAndRestore`."""

import os

os.environ["KERAS_BACKEND"] = "torch"

import freezing
import keras
import numpy
import toy


class Progress(keras.callbacks.Callback):
    def on_train_begin(self, logs=None):
        self.start = None

    def on_train_batch_begin(self, batch, logs=None):
        done = int(self.model.optimizer.iterations.numpy())
        self.start = done if self.start is None else self.start
        freezing.before_step(done + 1)


run_dir, options = toy.arguments()
keras.utils.set_random_seed(0)
if found := toy.numbered(run_dir, "epoch-*.keras"):
    model = keras.models.load_model(found[-1])
else:
    model = keras.Sequential([keras.Input((toy.WIDTH,)), keras.layers.Dense(toy.WIDTH), keras.layers.Dense(toy.WIDTH)])
    model.compile(keras.optimizers.Adam(0.01), "mse")
    model.optimizer.build(model.trainable_variables)  # Otherwise a backup's moments have nowhere to be loaded into.

if "backup" in options:
    saver = keras.callbacks.BackupAndRestore(str(run_dir / "backup"))
else:
    saver = keras.callbacks.ModelCheckpoint(str(run_dir / "epoch-{epoch}.keras"))
inputs, targets = map(numpy.concatenate, zip(*map(toy.batch, range(toy.SAVE_EVERY)), strict=True))
progress = Progress()
model.fit(
    inputs,
    targets,
    batch_size=len(inputs) // toy.SAVE_EVERY,
    initial_epoch=int(model.optimizer.iterations.numpy()) // toy.SAVE_EVERY,
    epochs=toy.STEPS // toy.SAVE_EVERY,
    shuffle=False,
    verbose=0,
    callbacks=[saver, progress],
)
toy.report(progress.start, toy.digest(model.get_weights()))
