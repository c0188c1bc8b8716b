"""The processes that have the app's code: a worker, and the child of an isolated run.

They call what the scheduler tells them to, end it when its time is up, and report. They decide
nothing, and open none of the daemon's files.
"""
