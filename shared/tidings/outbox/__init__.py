"""The sending end of a hop: rows wait here until their receiver has confirmed them."""
