"""Traces the system calls of an import and of its child processes, with ptrace and a seccomp filter.

`session` is the import's end, and `tracer` a process of its own. That starts for each import, so its modules load only
the standard library.
"""
