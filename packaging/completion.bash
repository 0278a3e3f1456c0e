# shellcheck shell=bash
# Completion for colld and its tools. It reads their --help, so it knows what they know.

_colld_commands() {
    "$1" --help | case ${1##*/} in
    colld-ctl) sed -n '/^Commands:/,/^$/s/^  \([a-z-]*\) .*/\1/p' ;;
    colld-bench) sed -n '/^Collectives:/,/^$/p' | tr '\n' ' ' | sed 's/^[^ ]*//; s/([^)]*)//g; s/[,;.]//g' ;;
    *) cat >/dev/null ;;
    esac
}

_colld() {
    local program=${COMP_WORDS[0]} current=${COMP_WORDS[COMP_CWORD]} commands command='' word words
    commands=" $(_colld_commands "$program" 2>/dev/null | tr '\n' ' ') "
    COMPREPLY=()
    for word in "${COMP_WORDS[@]:1:COMP_CWORD-1}"; do
        [[ $word != -- ]] || return 0 # the rest is the job's own command line
        [[ -n $command || $commands != *" $word "* ]] || command=$word
    done
    if [[ $current == -* ]]; then
        words=$("$program" ${command:+"$command"} --help 2>/dev/null |
            sed '/^Examples:/,$d' | grep -oE -- '--[a-z][a-z-]+' | sort -u)
    elif [[ -z $command && ${COMP_WORDS[COMP_CWORD - 1]} != --socket ]]; then
        words=$commands
    fi
    mapfile -t COMPREPLY < <(compgen -W "${words-}" -- "$current")
}

complete -o default -F _colld colld colld-bench colld-ctl colld-report colld-run
