"""`gestures bench`: times every feature on synthetic inputs and checks the speed targets."""
