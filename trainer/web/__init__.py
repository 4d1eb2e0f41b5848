"""The web page. It fills in the commands, runs them, and shows what they write.

The server loads neither TensorFlow nor Beam: commands and models run in child processes.

`server` serves `page`, whose tabs are built from `form`, `pickers` and `job_panel`. `submissions`
turns a form into command lines, `jobs` runs them, and `views` renders their results as HTML.
"""
