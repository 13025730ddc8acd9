#!/bin/sh
# Runs the program of sbx's that has this link's name, with its own C library.
exec /.sbx/usr/bin/ld.so --library-path /.sbx/usr/lib --argv0 "${0##*/}" "/.sbx/usr/sbin/${0##*/}" "$@"
