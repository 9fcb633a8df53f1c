"""The steps from detector counts to line integrals. `dynrecon.io.corrections` applies them in order."""
