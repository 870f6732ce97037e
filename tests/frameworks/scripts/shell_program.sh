#!/bin/sh
step=$(cat "saved$RANK" 2>/dev/null || echo 0)
while [ "$step" -lt 10 ]; do
    echo "rank $RANK (pid $$) has done $step steps"
    while [ "$step" = 6 ] && [ ! -e go ]; do sleep 0.05; done
    step=$((step + 1))
    [ "$step" != 4 ] || echo "$step" >"saved$RANK"
done
echo "rank $RANK (pid $$) ends with $step"
