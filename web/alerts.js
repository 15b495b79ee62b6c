// An invalid plan, shown on the canvas whether or not the panel is open.
import { api } from '../../scripts/api.js'
import { app } from '../../scripts/app.js'
import { applyAdvice, runAnyway, wayOut } from './actions.js'
import { foreignCards, withCardNames } from './cards.js'
import { button, element } from './dom.js'
import { goTo, isOurs, nodeAt } from './graph.js'
import { state, subscribe } from './state.js'

const BADGE = 'cannot run'
const BADGE_LOOK = `content: '${BADGE}'; position: absolute; inset: -24px 0 auto auto; padding: 2px 8px;
  border-radius: 6px; background: #b3261e; color: #fff; font-size: 12px`
const banner = element('div', { className: 'stagehand-banner', role: 'alert' })
// Nodes 2.0 would show a badge for ever, so there a style stands in for it.
const badgeStyle = element('style')
const badge = () =>
  new window.LGraphBadge({ text: window.LiteGraph.vueNodesMode ? '' : BADGE, fgColor: '#fff', bgColor: '#b3261e' })
let marked = []
let dismissed = null // the message that the user has closed, for as long as its cause lasts

export function showAlerts(openPanel) {
  const show = () => {
    const blockers = refusals()
    mark(blockers)
    if (dismissed !== blockers[0]?.message) dismissed = null
    if (!blockers.length || dismissed) return banner.remove()
    banner.replaceChildren(...content(blockers, openPanel).filter(Boolean))
    document.body.append(banner)
  }
  subscribe((changes) => ('plan' in changes || 'isPanelOpen' in changes) && show())
  // Newer editors do not show why a run was refused.
  for (const type of ['promptQueueing', 'promptQueued']) {
    api.addEventListener(type, () => {
      dismissed = null
      show()
    })
  }
  document.head.append(badgeStyle)
  app.canvas.canvas.addEventListener('litegraph:set-graph', () => mark(refusals()))
}

/** Stagehand refuses no run that has none of its nodes, and a graph with no output is still being built. */
function refusals() {
  const isOurRun = Object.values(state.prompt ?? {}).some((node) => isOurs(node.class_type))
  return isOurRun && !state.plan.warnings.some((each) => each.code === 'no_output') ? state.plan.blockers : []
}

function content([first, ...others], openPanel) {
  const { advice, nodeId } = wayOut(state.plan, first)
  const dismiss = () => {
    dismissed = first.message
    banner.remove()
  }
  return [
    element('strong', {}, 'This run will be refused.'),
    element('span', {}, withCardNames(first.message), others.length && ` (${others.length} more)`),
    advice && element('span', { className: 'stagehand-way-out' }, advice.message),
    advice && button('Apply', () => applyAdvice(advice.changes)),
    nodeId != null && button('Go to node', () => goTo(nodeId)),
    state.plan.forceable && button('Run anyway', runAnyway),
    !state.isPanelOpen && button(foreignCards().size ? 'Remap cards' : 'Show plan', openPanel),
    button('×', dismiss, { ariaLabel: 'Close' })
  ]
}

/** Each blocker's node, and the subgraph nodes around it. */
function mark(blockers) {
  for (const node of marked.filter((each) => each.badges.includes(badge))) {
    node.badges.splice(node.badges.indexOf(badge), 1)
  }
  const paths = blockers.map((each) => String(each.node_id).split(':'))
  const nodes = paths.flatMap((path) => path.map((_, depth) => nodeAt(path.slice(0, depth + 1).join(':'))))
  marked = [...new Set(nodes)].filter((node) => node?.badges)
  for (const node of marked) node.badges.push(badge)
  const inView = marked.filter((node) => node.graph === app.canvas.graph)
  const rule = (node) => `.lg-node[data-node-id="${CSS.escape(node.id)}"]::after { ${BADGE_LOOK} }`
  badgeStyle.textContent = inView.map(rule).join('')
  app.canvas.setDirty(true, true)
}
