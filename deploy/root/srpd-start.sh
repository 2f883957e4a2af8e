#!/bin/sh
# dracut sources this before it starts udev.
/usr/libexec/srpd/root/start || :
