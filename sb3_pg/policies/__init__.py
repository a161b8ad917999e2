"""SB3 policies: building them, scaling their inputs and outputs, and inspecting them."""
