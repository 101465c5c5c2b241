"""Makes a declared job from the templates of a job that Nomad runs."""
