#!/bin/sh
# dracut sources this to learn whether the boot may go on. The ordinary service must find the root's device there.
[ ! -e /run/srpd/root-waiting ]
