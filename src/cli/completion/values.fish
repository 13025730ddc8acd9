function __fish_sbx_values
    set -l words (commandline -opc)
    set -l current (commandline -ct)
    set -e words[1]
    command sbx completion fish -- $words "$current" 2>/dev/null | string replace -r -- '^--[^=]*=' '' | string match -r '.+'
end
complete -c sbx -f -n '__fish_sbx_values >/dev/null' -a '(__fish_sbx_values)'
