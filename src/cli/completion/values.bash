# shellcheck shell=bash
_sbx() {
    local value
    COMPREPLY=()
    while IFS= read -r value; do
        COMPREPLY+=("$value")
    done <<<"$(command sbx completion bash -- "${COMP_WORDS[@]:1:COMP_CWORD}" "${2-${COMP_WORDS[COMP_CWORD]}}" 2>/dev/null)"
    if [[ -z ${COMPREPLY[0]} ]]; then
        COMPREPLY=()
        _sbx_static "$@"
    fi
}
