#!/bin/sh
# dracut sources this when it is about to give up on the root. New work starts its wait anew.
# shellcheck disable=SC2154
[ ! -e /run/srpd/root-waiting ] || : >"$hookdir/initqueue/work"
