"""The product of activations with an fp8 weight, or with stacked experts."""
