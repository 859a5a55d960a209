"""The record formats, each of which turns a record into raw examples. Read `registry` first."""
