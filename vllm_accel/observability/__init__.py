"""What the plugin says about itself."""
