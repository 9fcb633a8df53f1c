"""The reconstruction methods: how the image and the velocity are parameterised and optimised."""
