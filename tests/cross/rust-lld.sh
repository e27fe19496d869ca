#!/usr/bin/env bash
# maturin words its options for a C compiler, as -Wl,a,b. LLD takes them as a b.
options=()
for option; do
    case $option in
        -Wl,*) IFS=, read -ra parts <<<"${option#-Wl,}" && options+=("${parts[@]}") ;;
        *) options+=("$option") ;;
    esac
done
exec rust-lld "${options[@]}"
