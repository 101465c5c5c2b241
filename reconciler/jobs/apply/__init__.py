"""Publishes the template texts of a job file as an edit to the running job, and watches the daemons roll it out."""
