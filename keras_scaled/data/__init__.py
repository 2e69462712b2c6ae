"""The input pipeline: reading, splitting, preprocessing and augmenting images for `tf.data`."""
