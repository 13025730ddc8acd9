_sbx() {
    local -a values
    values=(${(f)"$(command sbx completion zsh -- "${(@Q)words[2,CURRENT-1]}" "${(Q)PREFIX}" 2>/dev/null)"})
    if (( $#values )); then compadd -a values; else _sbx_static "$@"; fi
}
