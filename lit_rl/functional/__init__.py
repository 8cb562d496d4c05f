"""Pure tensor maths. Nothing here knows Lightning or Gymnasium."""
