// The self-check, and its report for a bug. Nothing is sent anywhere.
import { button, count, element, note } from './dom.js'
import { server } from './server.js'

const view = element('div', { className: 'stagehand-section stagehand-self-check' })
draw()

export function selfCheck() {
  return view
}

function draw(...content) {
  view.replaceChildren(button('Run self-check', run), ...content.flat().filter(Boolean))
}

async function run() {
  const waiting = 'Checking, after whatever is in the queue…'
  view.replaceChildren(note(waiting))
  try {
    draw(outcome(await server.check()))
  } catch (error) {
    draw(note(error.message))
  }
}

function outcome({ ok, checks, versions }) {
  const failed = checks.filter((each) => !each.ok)
  const summary = ok
    ? `All ${checks.length} checks passed.`
    : `${count(failed.length, 'check')} of ${checks.length} failed.`
  const lines = [
    summary,
    ...checks.filter((each) => each.detail).map((each) => `${each.ok ? 'ok' : 'FAILED'} ${sentence(each)}`),
    ...Object.entries(versions).map((pair) => pair.join(' '))
  ]
  const report = element('textarea', { readOnly: true, ariaLabel: 'Self-check report', value: lines.join('\n') })
  return [
    element('strong', {}, summary),
    failed.map((each) => element('div', { className: 'stagehand-finding stagehand-blocker' }, sentence(each))),
    report,
    button('Copy report', (event) => copy(report, event.target))
  ].flat()
}

function sentence({ name, detail }) {
  return `${name}: ${detail}`
}

/** Pages that come over the local network have no clipboard object. */
function copy(report, pressed) {
  report.select()
  pressed.textContent = document.execCommand('copy') ? 'Copied' : 'Press Ctrl+C to copy'
}
